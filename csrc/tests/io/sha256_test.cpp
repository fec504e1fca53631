#include "io/sha256.hpp"

#include "tests/check.hpp"

namespace portackpt::tests {

// The expected digests are from Python's hashlib.
TEST(sha256_is_right_on_either_side_of_each_length_that_changes_its_padding) {
  CHECK(io::sha256(std::string(0, '\xE9')) ==
        "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  CHECK(io::sha256(std::string(55, '\xE9')) ==
        "4360c08f65b8587805be341bb5578175f084778be8516ca7d454bb777c392817");
  CHECK(io::sha256(std::string(56, '\xE9')) ==
        "122c3722de62b26d87b9c9052858242407aa9bf046f765b4f068b91aac77810d");
  CHECK(io::sha256(std::string(63, '\xE9')) ==
        "5d09c64d021c3c4d56de5e9f1c9b7ded064a64b1591aaf9822365d6b706d7538");
  CHECK(io::sha256(std::string(64, '\xE9')) ==
        "c474a957abb73dee49898fdd83f1c6bbee90ea6044f30087a106653afd613297");
  CHECK(io::sha256(std::string(1000000, '\xE9')) ==
        "e13ae02395c4df88e5f89040394ebd8cba03b923047b5f75f8c2c09fc72460e2");
}

}  // namespace portackpt::tests
