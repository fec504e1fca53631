cmake_minimum_required(VERSION 3.18)
project(libtorch_tests LANGUAGES CXX)

add_subdirectory(../../../examples/cpp examples)

find_package(portackpt REQUIRED)
find_package(Torch REQUIRED)
get_target_property(torch_headers torch INTERFACE_INCLUDE_DIRECTORIES)
foreach(program trainer parts)
  add_executable(${program} ${program}.cpp)
  target_compile_features(${program} PRIVATE cxx_std_20)
  target_compile_options(${program} PRIVATE -Wall -Wextra -Wshadow -Werror)
  target_link_libraries(${program} PRIVATE portackpt::portackpt torch)
  # An imported target's headers would count as the system's, which hides their warnings.
  target_include_directories(${program} SYSTEM PRIVATE ${torch_headers} ${TORCH_INCLUDE_DIRS})
  set_target_properties(${program} PROPERTIES NO_SYSTEM_FROM_IMPORTED ON)
endforeach()
