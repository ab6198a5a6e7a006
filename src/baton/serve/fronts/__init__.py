"""`--api-server-count`: several routers behind one port, and the parent that keeps them running."""
