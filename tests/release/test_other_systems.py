"""What setup.py and cibuildwheel would do on macOS and Windows, as far as Linux can show."""

import json
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest
from native.builds import ROOT, run

# Runs setup.py as on another system, and prints what it would have built.
AS_ELSEWHERE = """
import json, os, runpy, setuptools, sys, sysconfig
def show(ext_modules, **_):
    print(json.dumps({**vars(ext_modules[0]), "macos": os.environ.get("MACOSX_DEPLOYMENT_TARGET")}))
sysconfig.get_config_vars()
sys.platform, setuptools.setup, sysconfig.get_platform = sys.argv[1], show, lambda: sys.argv[2]
runpy.run_path("setup.py")
"""


def extension(system, platform, **environment):
    printed = run(sys.executable, "-c", AS_ELSEWHERE, system, platform, folder=ROOT, **environment)
    return json.loads(printed)


def test_msvc_gets_nominmax_and_none_of_gccs_options():
    built = extension("win32", "win-amd64")
    assert {"-DNOMINMAX", "/std:c++17"} <= set(built["extra_compile_args"])
    options = built["extra_compile_args"] + built["extra_link_args"]
    assert all(option.startswith(("/", "-D")) for option in options)


@pytest.mark.parametrize(("asked", "used"), [("", "10.15"), ("10.9", "10.15"), ("14", "14")])
def test_the_macos_target_has_std_filesystem(asked, used):
    built = extension("darwin", "macosx-10.9-x86_64", MACOSX_DEPLOYMENT_TARGET=asked)
    assert built["macos"] == used
    assert not any("version-min" in option for option in built["extra_compile_args"])


def test_cmake_and_cibuildwheel_agree_with_setup_py(tmp_path):
    built = extension("darwin", "macosx-10.9-x86_64")
    run("cmake", "-S", ROOT, "-B", tmp_path, "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON")
    commands = json.loads((tmp_path / "compile_commands.json").read_text())
    [command] = [each["command"] for each in commands if each["file"].endswith("windows.cpp")]
    cmakes, ours = command.split(), built["extra_compile_args"]
    assert {o for o in cmakes if o[:2] == "-D"} == {"-DNDEBUG", *(o for o in ours if o[:2] == "-D")}
    assert f'MACOSX_DEPLOYMENT_TARGET = "{built["macos"]}"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize(("processor", "oldest"), [("x86_64", None), ("aarch64", "11.0")])
def test_every_source_compiles_for_macos(processor, oldest, tmp_path):
    """With Apple's headers as Zig ships them, and this Python's."""
    built = extension("darwin", f"macosx-10.9-{processor}")
    target = f"{processor}-macos.{oldest or built['macos']}"
    options = [option for option in built["extra_compile_args"] if option not in ("-O2", "-MD")]
    options += [f"-I{path}" for path in (*built["include_dirs"], sysconfig.get_path("include"))]
    options += ["-Wall", "-Wextra", "-Werror", "-Wno-nullability-completeness"]
    if processor == "x86_64":  # Zig switches off by name what clang takes to be part of SSE4.2
        options.append("-mcpu=baseline+crc32")

    def compiled(source):
        made = tmp_path / f"{source.parent.name}-{source.stem}.o"
        zig = [sys.executable, "-m", "ziglang", "c++", "-target", target]
        run(*zig, *options, "-fno-sanitize=all", "-c", source, "-o", made, folder=ROOT)
        return made.read_bytes()[:4]

    sources = [path for path in ROOT.glob("csrc/*/*.cpp") if path.parent.name != "tests"]
    assert {ROOT / source for source in built["sources"]} < set(sources)
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(compiled, sources)) == {b"\xcf\xfa\xed\xfe"}  # 64-bit Mach-O
    print(f"{len(sources)} sources compiled for {target}")


@pytest.mark.parametrize(
    ("platform", "tags"),
    [
        ("linux", {"manylinux_x86_64", "manylinux_aarch64"}),
        ("macos", {"macosx_x86_64", "macosx_arm64"}),
        ("windows", {"win_amd64"}),
    ],
)
def test_cibuildwheel_has_a_wheel_for_each_python_and_processor(platform, tags):
    command = [sys.executable, "-m", "cibuildwheel", "--print-build-identifiers"]
    listed = run(*command, "--platform", platform, folder=ROOT).split()
    assert set(listed) == {f"cp3{minor}-{tag}" for minor in range(10, 15) for tag in tags}
