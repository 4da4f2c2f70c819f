"""File system access and output directories with manifests."""
