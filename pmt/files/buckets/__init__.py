"""Object stores: the client, multipart uploads and removal."""
