"""One transport per engine. A transport delivers messages and arrays between ranks."""
