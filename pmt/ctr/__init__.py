"""What the `pmt` command runs: a DLRM trained on click logs. Nothing here is public API."""
