"""What travels: the protobuf messages, their generated code, and the codec."""
