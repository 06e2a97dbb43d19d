"""The gateway: HTTP and text. All of a request's text state is here, so none of it migrates."""
