"""`kvferry bench scheduler`: how fast the scheduler alone places requests on a busy cluster."""
