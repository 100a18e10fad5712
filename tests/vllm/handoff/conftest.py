import os

# These start a dozen real servers, which takes too long for CI.
collect_ignore = [] if os.environ.get("XFERKIT_TEST_FLEET") else ["test_fleet.py"]
