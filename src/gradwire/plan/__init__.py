"""What is sent, in which pieces, and how many bytes that takes."""
