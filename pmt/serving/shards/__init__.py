"""Serving an export whose rows are spread over shards.

Each shard holds one range of every bank's keys, since that is one range of bytes in each file. It
sends the rows that a request names as they are stored, and the caller pools them with the kernels
that serve a local export. So the results are those of one process, to the bit.
"""
