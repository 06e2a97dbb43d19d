"""The block manager. Blocks are integers here, and the engine holds their bytes."""
