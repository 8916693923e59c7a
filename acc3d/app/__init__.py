"""The job store, the HTTP API and the web page on top of it, and the desktop viewer."""
