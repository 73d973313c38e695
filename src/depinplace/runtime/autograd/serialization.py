"""Where torch opens a file in C++, past Python's `open`."""

from depinplace.runtime.autograd import private

# In `torch.serialization`. It takes the path that `torch.save` writes to.
ZIP_WRITER: str = private.fetch("serialization._open_zipfile_writer_file").__name__
