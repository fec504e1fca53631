# What the sources need from any build. setup.py reads this file too, so keep to plain `set` lines.
set(portackpt_cxx_standard 17)
# Without NOMINMAX, windows.h makes macros of min and max.
set(portackpt_definitions _FILE_OFFSET_BITS=64 NOMINMAX)
# The first with std::filesystem.
set(portackpt_oldest_macos 10.15)
