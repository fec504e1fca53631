cmake_minimum_required(VERSION 3.18)

file(STRINGS csrc/include/portackpt/version.hpp version REGEX "define PORTACKPT_VERSION")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(portackpt VERSION ${version} LANGUAGES CXX)

option(PORTACKPT_BUILD_TESTS "Build the C++ tests" OFF)
option(PORTACKPT_WERROR "Treat compiler warnings as errors" OFF)

if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(PORTACKPT_WERROR)
  add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Werror)
endif()

find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS csrc/hdf5/*.cpp csrc/io/*.cpp csrc/checkpoint/*.cpp)
add_library(portackpt STATIC ${sources})
target_compile_features(portackpt PUBLIC cxx_std_17)
target_include_directories(portackpt PUBLIC csrc/include PRIVATE csrc)
target_link_libraries(portackpt PUBLIC Threads::Threads)

if(PORTACKPT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(csrc/tests)
endif()
