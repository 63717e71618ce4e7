# The stand-in device would stay for all later tests, so test_isolated.py runs these on their own.
collect_ignore = ["isolated"]
