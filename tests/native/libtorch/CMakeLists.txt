cmake_minimum_required(VERSION 3.18)
project(libtorch_tests LANGUAGES CXX)

add_subdirectory(../../../examples/cpp examples)

find_package(portackpt REQUIRED)
find_package(Torch REQUIRED)
add_executable(trainer trainer.cpp)
target_compile_features(trainer PRIVATE cxx_std_20)
target_compile_options(trainer PRIVATE -Wall -Wextra -Wshadow -Werror)
target_link_libraries(trainer PRIVATE portackpt::portackpt torch)
# An imported target's headers would count as the system's, which hides their warnings.
get_target_property(torch_headers torch INTERFACE_INCLUDE_DIRECTORIES)
target_include_directories(trainer SYSTEM PRIVATE ${torch_headers} ${TORCH_INCLUDE_DIRS})
set_target_properties(trainer PROPERTIES NO_SYSTEM_FROM_IMPORTED ON)
