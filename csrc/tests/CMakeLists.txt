# The library under test stays optimised; optimising the tests would only triple their build time.
add_compile_options($<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-O0>)
# Beside the shared library, which is where Windows looks for it.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

file(GLOB sources CONFIGURE_DEPENDS *.cpp */*_test.cpp)
add_executable(core_tests ${sources})
target_include_directories(core_tests PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
set_source_files_properties(vectors_test.cpp resolve/storage_test.cpp fuzz/target.cpp PROPERTIES
                            COMPILE_DEFINITIONS VECTORS="${PROJECT_SOURCE_DIR}/spec/vectors")
target_link_libraries(core_tests PRIVATE portackpt::portackpt Threads::Threads)

# Most of the time to compile a file goes into these.
set(usual <algorithm> <filesystem> <functional> <map> <memory> <mutex> <optional> <set> <string>
          <unordered_map> <variant> <vector>)
target_precompile_headers(portackpt PRIVATE ${usual} <complex>)
target_precompile_headers(core_tests PRIVATE ${usual} <complex> <fstream> <random>)

add_executable(c_tests programs/c_tests.c)
set_target_properties(c_tests PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(c_tests PRIVATE portackpt::c)
target_compile_definitions(c_tests PRIVATE VECTORS="${PROJECT_SOURCE_DIR}/spec/vectors")

add_executable(copy_checkpoint programs/copy_checkpoint.cpp)
target_link_libraries(copy_checkpoint PRIVATE portackpt::portackpt)

add_test(NAME core COMMAND core_tests)
add_test(NAME core_with_portable_crc COMMAND core_tests)
set_tests_properties(core_with_portable_crc PROPERTIES ENVIRONMENT PORTACKPT_PORTABLE_CRC=1)
add_test(NAME c_abi COMMAND c_tests)

add_custom_target(sanitized DEPENDS core_tests)
# The library is compiled once, for the fuzzer and the tests alike.
if(PORTACKPT_SANITIZE MATCHES address)
  target_compile_options(portackpt PRIVATE -fsanitize=fuzzer-no-link)
  add_executable(fuzz_reader fuzz/target.cpp fuzz/mutator.cpp)
  set_source_files_properties(fuzz/mutator.cpp PROPERTIES COMPILE_OPTIONS -O1)
  target_include_directories(fuzz_reader PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
  target_link_libraries(fuzz_reader PRIVATE portackpt::portackpt -fsanitize=fuzzer)
  add_dependencies(sanitized fuzz_reader)
endif()
