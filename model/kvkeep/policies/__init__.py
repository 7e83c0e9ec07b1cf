"""What a cache keeps."""
