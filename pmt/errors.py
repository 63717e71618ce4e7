"""The errors that pmt raises besides Python's own. A bad id is an `IndexError`, as in torch."""


class Error(RuntimeError):
    """An operation that pmt cannot carry out."""


class ShardError(Error):
    """A shard or a trainer died, stopped answering or could not be started.

    After a shard is lost, its tables refuse all use until `pmt.load` restores them on new shards.
    An export that was served from it comes back with `update`.
    """


class CheckpointError(Error):
    """A checkpoint or an export is missing, damaged, out of reach or does not fit the model."""
