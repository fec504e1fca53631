file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/../csrc/include/portackpt/version.hpp portackpt_version_line
     REGEX "define PORTACKPT_VERSION")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" portackpt_version "${portackpt_version_line}")
