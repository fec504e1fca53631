cmake_minimum_required(VERSION 3.18)

include(cmake/version.cmake)
include(cmake/flags.cmake)
project(portackpt VERSION ${portackpt_version} LANGUAGES CXX)

string(COMPARE EQUAL "${CMAKE_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}" is_top_level)
option(PORTACKPT_INSTALL "Add the install rules" ${is_top_level})
option(PORTACKPT_BUILD_TESTS "Build the C++ tests" OFF)
option(PORTACKPT_WERROR "Treat compiler warnings as errors" OFF)
set(PORTACKPT_SANITIZE "" CACHE STRING "Clang's sanitizers: address,undefined or thread")

if(APPLE AND CMAKE_OSX_DEPLOYMENT_TARGET
   AND CMAKE_OSX_DEPLOYMENT_TARGET VERSION_LESS portackpt_oldest_macos)
  message(FATAL_ERROR "portackpt needs CMAKE_OSX_DEPLOYMENT_TARGET ${portackpt_oldest_macos} or later")
endif()
if(is_top_level AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(PORTACKPT_WERROR)
  add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Werror)
endif()
if(PORTACKPT_SANITIZE)
  # The standard library's assertions see an overrun of a view that stays inside its allocation.
  add_compile_options(-fsanitize=${PORTACKPT_SANITIZE} -fno-sanitize-recover=all
                      -gline-tables-only -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${PORTACKPT_SANITIZE})
endif()

include(GNUInstallDirs)
find_package(Threads REQUIRED)
set(headers
    "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>"
    "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")

file(GLOB sources CONFIGURE_DEPENDS
     csrc/hdf5/*.cpp csrc/io/*.cpp csrc/codec/*.cpp csrc/checkpoint/*.cpp csrc/resolve/*.cpp
     csrc/library/*.cpp)
add_library(portackpt STATIC ${sources})
add_library(portackpt::portackpt ALIAS portackpt)
target_compile_features(portackpt PUBLIC cxx_std_${portackpt_cxx_standard})
target_compile_definitions(portackpt PRIVATE ${portackpt_definitions})
target_include_directories(portackpt PUBLIC ${headers} PRIVATE csrc)
target_link_libraries(portackpt PRIVATE Threads::Threads)

file(GLOB sources CONFIGURE_DEPENDS csrc/c/*.cpp)
add_library(portackpt_c SHARED ${sources})
add_library(portackpt::c ALIAS portackpt_c)
target_include_directories(portackpt_c PUBLIC ${headers} PRIVATE csrc)
target_link_libraries(portackpt_c PRIVATE portackpt)
set_target_properties(portackpt_c PROPERTIES
                      DEFINE_SYMBOL PORTACKPT_BUILDING_C EXPORT_NAME c SOVERSION 1)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  target_link_options(portackpt_c PRIVATE
                      "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")
endif()

set_target_properties(portackpt portackpt_c PROPERTIES
                      CXX_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)

if(PORTACKPT_INSTALL)
  include(CMakePackageConfigHelpers)
  set(package ${CMAKE_INSTALL_LIBDIR}/cmake/portackpt)
  write_basic_package_version_file(portackptConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
  install(TARGETS portackpt portackpt_c EXPORT portackptTargets)
  install(DIRECTORY csrc/include/portackpt TYPE INCLUDE)
  install(EXPORT portackptTargets NAMESPACE portackpt:: DESTINATION ${package})
  install(FILES cmake/installed.cmake DESTINATION ${package} RENAME portackptConfig.cmake)
  install(FILES "${PROJECT_BINARY_DIR}/portackptConfigVersion.cmake" DESTINATION ${package})
endif()

if(PORTACKPT_BUILD_TESTS)
  enable_language(C)
  enable_testing()
  add_subdirectory(csrc/tests)
endif()
