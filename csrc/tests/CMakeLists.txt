file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(core_tests ${sources})
target_include_directories(core_tests PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
target_link_libraries(core_tests PRIVATE portackpt)
# The library under test stays optimised; optimising the tests would only triple their build time.
target_compile_options(core_tests PRIVATE $<$<NOT:$<CXX_COMPILER_ID:MSVC>>:-O0>)

add_test(NAME core COMMAND core_tests)
add_test(NAME core_with_portable_crc COMMAND core_tests)
set_tests_properties(core_with_portable_crc PROPERTIES ENVIRONMENT PORTACKPT_PORTABLE_CRC=1)
