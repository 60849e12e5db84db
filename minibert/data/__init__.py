"""From files to batches: readers, the token cache, order, masking and windows."""
