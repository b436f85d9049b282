"""What a stream keeps on disk."""
