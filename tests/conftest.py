import signal

# A background job starts with SIGINT ignored, and its children inherit that. Tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
