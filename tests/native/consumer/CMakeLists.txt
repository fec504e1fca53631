# A user's project: a C++ program and a C program, with the library from wherever the test says.
cmake_minimum_required(VERSION 3.18)
project(consumer LANGUAGES C CXX)

if(CHECKOUT)
  add_subdirectory(${CHECKOUT} portackpt)
else()
  find_package(portackpt ${WANTED_VERSION} REQUIRED)
endif()

add_executable(classify ../../../examples/cpp/classify.cpp)
target_link_libraries(classify PRIVATE portackpt::portackpt)

add_executable(print_step print_step.c)
target_link_libraries(print_step PRIVATE portackpt::c)
