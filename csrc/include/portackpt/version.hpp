#pragma once

// The library's one version number; setup.py reads it from here.
#define PORTACKPT_VERSION "0.2.0"
