cmake_minimum_required(VERSION 3.18)
project(portackpt_examples LANGUAGES CXX)

find_package(portackpt 0.1 REQUIRED)

add_executable(classify classify.cpp)
target_link_libraries(classify PRIVATE portackpt::portackpt)

# Found if CMAKE_PREFIX_PATH has libtorch, or the torch wheel's torch.utils.cmake_prefix_path.
find_package(Torch QUIET)
if(Torch_FOUND)
  add_executable(resume resume.cpp)
  target_compile_features(resume PRIVATE cxx_std_20)
  target_link_libraries(resume PRIVATE portackpt::portackpt torch)
endif()
