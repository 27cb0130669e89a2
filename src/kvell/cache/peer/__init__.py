"""Other servers as a tier. A borrower asks by key over HTTP, and the bytes move through `kvell.transfer`."""
