"""A model of a small C project and its recipe, independent of the engine.

A source file is a mapping from slots to integers. Padding lines separate the slots, so changes to
different slots merge without conflict. A change is {path: {slot: value}}, or {path: None} for a
deleted file.
"""

from dataclasses import dataclass, field

from harness import PADDING, create_unified_diff

SLOTS = ("upstream", "patch", "fixup", "local")
HEADER = "src/common.h"
GENERATOR_INPUT = "tools/table.inc"  # the custom command does not declare it
VENDOR_SOURCE = "vendor/v0.c"  # built by Make, in an external project
FIXED_FILES = (
    *("src/f0.c", "src/f1.c", "src/f2.c", HEADER, "data.txt"),
    *(GENERATOR_INPUT, VENDOR_SOURCE),
)
OPTIONAL_FILES = ("src/f3.c", "src/f4.c", "vendor/v1.c")
# Files outside the project, each with the content for a value of 0 and of 1. None means absent.
EXTERNAL_FILES = {
    "cc": [f'#!/bin/sh\nexec cc -DCOMPILER={value} "$@"\n' for value in (0, 1)],
    "external.h": ["#define EXTERNAL 0\n", "#define EXTERNAL 1\n"],
    "optional.h": [None, "int from_optional = 1;\n"],
    "library.c": [f"int external(void) {{ return {value}; }}\n" for value in (0, 1)],
    "read_by_configure": ["0", "1"],
    "probed_by_configure": [None, ""],
    "read_by_generator": ["int from_outside = 0;\n", "int from_outside = 1;\n"],
    "read_by_install": ["0", "1"],
}
# The header that each source file includes.
INCLUDES = {"src/f0.c": "common.h", "src/f1.c": "external.h", "src/f2.c": "generated.h"}

CMAKE_LISTS = """\
cmake_minimum_required(VERSION 3.20)
project(demo C)
file(READ NUMBER number)
file(READ ${EXTERNAL}/read_by_configure version)
if(EXISTS ${EXTERNAL}/probed_by_configure)
  set(version "${version} + 10")
endif()
file(WRITE ${CMAKE_BINARY_DIR}/generated.h "#define GENERATED 100 * ${number} + ${version}")
file(WRITE ${CMAKE_SOURCE_DIR}/in_source_output.txt "${number}")
file(GLOB sources src/*.c extra/*.c)
add_custom_command(OUTPUT table.c COMMAND sh ${CMAKE_SOURCE_DIR}/tools/generate.sh ${EXTERNAL})
include(ExternalProject)
ExternalProject_Add(vendor SOURCE_DIR ${CMAKE_SOURCE_DIR}/vendor BINARY_DIR vendor-build
  CONFIGURE_COMMAND "" BUILD_COMMAND make -f ../../src/vendor/Makefile INSTALL_COMMAND ""
  BUILD_BYPRODUCTS vendor-build/libvendor.a)
add_executable(demo main.c table.c ${sources})
target_include_directories(demo PRIVATE ${EXTERNAL} ${CMAKE_BINARY_DIR})
target_link_directories(demo PRIVATE ${EXTERNAL})
target_link_libraries(demo external ${CMAKE_BINARY_DIR}/vendor-build/libvendor.a)
set(CMAKE_SKIP_RPATH ON)
if(DEFINED LEVEL)
  set_source_files_properties(src/f0.c PROPERTIES COMPILE_DEFINITIONS LEVEL=${LEVEL})
endif()
install(TARGETS demo)
install(FILES data.txt in_source_output.txt ${EXTERNAL}/read_by_install DESTINATION share)
install(FILES ${CMAKE_BINARY_DIR}/vendor-build/libvendor.a DESTINATION lib)
"""
MAIN_SOURCE = """\
int external(void);
extern int v0_local;
int flag = FLAG, compiler = COMPILER;
int main(void) { return external() + v0_local; }
"""
GENERATOR_SCRIPT = 'cat "${0%/*}/table.inc" "$1/read_by_generator" > table.c\n'
VENDOR_MAKEFILE = """\
VPATH = ../../src/vendor
libvendor.a: $(sort $(notdir $(patsubst %.c,%.o,$(wildcard $(VPATH)/*.c))))
\tar rcD $@ $^
"""


def format_slot_line(path, slot, value):
    stem = path.rpartition("/")[2].partition(".")[0]
    if path == HEADER:
        return f"#define {slot} {value}\n"
    return f"int {stem}_{slot} = {value};\n"


def render_file(path, slots):
    """Return the text of `path` with the values in `slots`, or "" if `slots` is None."""
    if slots is None:
        return ""
    prologue = f'#include "{INCLUDES[path]}"\n' if path in INCLUDES else ""
    epilogue = {
        "src/f0.c": f"int from_header[] = {{{', '.join(SLOTS)}}};\n"
        "#ifdef LEVEL\nint level = LEVEL;\n#endif\n",
        "src/f1.c": '#if __has_include("optional.h")\n#include "optional.h"\n#endif\n'
        "int from_external = EXTERNAL;\n",
        # A unity group with both of these is split.
        "src/f2.c": "static int clash = 2;\nint generated = GENERATED;\n",
        "src/f3.c": "static int clash = 3;\n",
    }.get(path, "")
    lines = (
        f"/* {slot} */\n" * 4 + format_slot_line(path, slot, slots.get(slot, 0)) for slot in SLOTS
    )
    return prologue + "".join(lines) + PADDING + epilogue


def apply_change(tree, change):
    """Return a copy of `tree` with `change` applied."""
    result = dict(tree)
    for path, slots in change.items():
        if slots is None:
            result.pop(path, None)
        else:
            result[path] = dict.fromkeys(SLOTS, 0) | result.get(path, {}) | slots
    return result


@dataclass
class Model:
    upstream: dict = field(
        default_factory=lambda: apply_change({}, {path: {} for path in FIXED_FILES})
    )
    number: int = 0
    release: int = 0
    extra_source: int | None = None
    transformations: dict = field(default_factory=dict)  # name: patch change or fixup value
    local_changes: dict = field(default_factory=dict)
    level: int | None = None
    flag: int = 0
    unity_size: int = 0  # 0 turns the unity build off
    external: dict = field(default_factory=lambda: dict.fromkeys(EXTERNAL_FILES, 0))
    data_package: str = "demo"
    comment: int = 0

    def iterate_layers(self):
        """Yield (name, tree before, tree after) for each transformation that changes the tree.

        The first item is the untransformed tree, with the name None.
        """
        tree = dict(self.upstream)
        if self.extra_source is not None:
            tree = apply_change(tree, {"extra/x.c": {"upstream": self.extra_source}})
        yield None, tree, tree
        for name, change in self.transformations.items():
            if isinstance(change, int):
                change = {path: {"fixup": change} for path in tree if path.startswith("src/f")}
            before, tree = tree, apply_change(tree, change)
            if before != tree:
                yield name, before, tree

    def get_recipe_tree(self):
        return list(self.iterate_layers())[-1][2]

    def render_upstream_files(self):
        non_slot_files = {
            "CMakeLists.txt": CMAKE_LISTS,
            "main.c": MAIN_SOURCE,
            "tools/generate.sh": GENERATOR_SCRIPT,
            "vendor/Makefile": VENDOR_MAKEFILE,
            "NUMBER": str(self.number),
        }
        return non_slot_files | {
            path: render_file(path, slots) for path, slots in self.upstream.items()
        }

    def render_prepare_section(self):
        """Return the recipe's `prepare` items, and the text of each patch by file name."""
        items, patches = [], {}
        for name, before, after in list(self.iterate_layers())[1:]:
            if isinstance(self.transformations[name], int):
                expression = f"s/_fixup = .*/_fixup = {self.transformations[name]};/"
                items.append(f"- {{name: {name}, sed: '{expression}', files: 'src/f*.c'}}")
                continue
            items.append(f"- patch: {name}.patch")
            patches[f"{name}.patch"] = f"Description {self.comment}\n\n" + "".join(
                create_unified_diff(
                    path, render_file(path, before.get(path)), render_file(path, after.get(path))
                )
                for path in sorted(before.keys() | after.keys())
            )
        return items, patches

    def get_object_inputs(self):
        """Map each source file name to all values that its object file depends on."""
        tree = apply_change(self.get_recipe_tree(), self.local_changes)
        external = self.external
        extra_inputs = {
            "src/f0.c": (tree[HEADER], self.level),
            "src/f1.c": (external["external.h"], external["optional.h"]),
            "src/f2.c": (
                self.number,
                external["read_by_configure"],
                external["probed_by_configure"],
            ),
            "table.c": (tree[GENERATOR_INPUT], external["read_by_generator"]),
        }
        return {
            path.rpartition("/")[2]: (
                tree.get(path),
                extra_inputs.get(path),
                self.flag,
                external["cc"],
            )
            for path in (*tree, "main.c", "table.c")
            if path.endswith(".c")
        }
