"""Who holds which page or slot, and which prefixes can be resumed. It deals in ids and never sees a tensor."""
