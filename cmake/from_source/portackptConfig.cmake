# The package that `portackpt --cmake-dir` points to. It builds the library as part of the caller's
# project, so with the caller's compiler and flags.
if(NOT TARGET portackpt::portackpt)
  enable_language(CXX)
  add_subdirectory("${CMAKE_CURRENT_LIST_DIR}/../.." "${CMAKE_BINARY_DIR}/_portackpt" EXCLUDE_FROM_ALL)
endif()
