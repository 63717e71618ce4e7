# These import the stand-in device, which would stay for all later tests. test_isolated.py runs them.
collect_ignore = ["isolated"]
