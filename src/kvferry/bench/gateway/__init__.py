"""What a gateway costs, beside routers that only pass bytes on."""
