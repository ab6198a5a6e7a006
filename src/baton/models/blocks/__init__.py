"""What families are assembled from. Each block reads its weights by name and records its ops."""
