"""HTTP/1.1 on httptools, in both directions. A general server and client take longer than all that the gate does."""
