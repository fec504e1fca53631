# As for an installed package: any version will do that is no older than the one asked for.
include("${CMAKE_CURRENT_LIST_DIR}/../version.cmake")
set(PACKAGE_VERSION ${portackpt_version})
if(NOT PACKAGE_VERSION VERSION_LESS PACKAGE_FIND_VERSION)
  set(PACKAGE_VERSION_COMPATIBLE TRUE)
endif()
if(PACKAGE_VERSION VERSION_EQUAL PACKAGE_FIND_VERSION)
  set(PACKAGE_VERSION_EXACT TRUE)
endif()
