"""Model-based test of correctness and minimal rebuilds under random changes and signals.

After each build, dist/ must be byte-identical to that of a clean build in another directory, only
objects whose inputs changed in the model may have been compiled, and a second run must execute no
task. MLBUILD_SOAK=N runs N longer sequences, and MLBUILD_SEED sets the random seed.
"""

import copy
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random

from harness import Project, compute_sha256, create_tar, replace_text_preserving_mtime
from model import (
    EXTERNAL_FILES,
    FIXED_FILES,
    GENERATOR_INPUT,
    OPTIONAL_FILES,
    VENDOR_SOURCE,
    Model,
    apply_change,
    format_slot_line,
    render_file,
)

SOAK_SEQUENCE_COUNT = int(os.environ.get("MLBUILD_SOAK", "0"))
SEED = int(os.environ.get("MLBUILD_SEED", "1"))
LOCAL_FILES = ("src/h0.c", "src/h1.c")
STEP_KINDS = ("fetch", "source", *["configure", "compile"] * 2, "stage", "package", "sbom")
CHANGE_METHOD_NAMES = []
statistics = Counter()


def register_change(method):
    CHANGE_METHOD_NAMES.append(method.__name__)
    return method


class IncrementalBuildMachine:
    def __init__(self, unity_size=0):
        self.directory = Path(tempfile.mkdtemp(prefix="mlbuild-loop-"))
        self.project = Project(self.directory / "project 0", self.directory / "cache")
        self.model = Model(unity_size=unity_size)
        self.history = []
        self.jobs = 2
        statistics["sequences"] += 1
        self.model_snapshots = []  # at the last successful build, and at each later run
        self.exempt_objects = set()  # may be recompiled even if their inputs are unchanged
        self.rewritten_sources = set()
        self.was_interrupted = False
        (self.directory / "external").mkdir()
        for name in EXTERNAL_FILES:
            self.write_external_file(name)
        self.write_recipe()
        self.project.check_doit("source:demo")
        self.model_snapshots = [copy.deepcopy(self.model)]
        self.exempt_all_objects()

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        if error_type:
            print(*self.history, f"The project is in {self.directory}", sep="\n")
        else:
            shutil.rmtree(self.directory)

    def change_and_run(self, random):
        scenarios = [self.change_and_build, self.change_and_kill] * 2
        scenarios += [self.edit_during_build, self.resolve_local_modifications]
        random.choice(scenarios)(random)

    def change_and_build(self, random):
        self.make_changes(random)
        self.build_and_verify(check_prediction=random.random() < 0.3)

    def change_and_kill(self, random):
        self.make_changes(random)
        for _ in range(random.randint(1, 9)):  # also interrupt the runs that perform recovery
            self.interrupt_build(random)
            if random.random() < 0.7:
                self.make_changes(random)

    def interrupt_build(self, random):
        process = self.start_build()
        for _ in range(random.choice([0, 1, 1, 2, 2, 3, 4, 5])):
            process.stdout.readline()
        time.sleep(random.random() ** 3 * 0.5)
        signum = random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
        random.choice([os.kill, os.killpg])(process.pid, signum)
        output = process.communicate()[0]
        self.history.append(f"{signum.name}, return code {process.returncode}: {output}")
        self.was_interrupted = True
        statistics["kills"] += process.returncode != 0
        statistics["operations"] += 1

    def edit_during_build(self, random):
        self.make_changes(random)
        process = self.start_build()
        step_kind = random.choice(STEP_KINDS)
        while (line := process.stdout.readline()) and step_kind not in line:
            pass
        time.sleep(random.random() ** 2 * 0.3)
        self.history.append(f"during {step_kind}:")
        # Stopped, so that the source step cannot rewrite a file between the edit's read and write.
        os.killpg(process.pid, signal.SIGSTOP)
        random.choice([self.modify_source_file, self.replace_external_file])(random)
        os.killpg(process.pid, signal.SIGCONT)
        output = process.communicate()[0]
        self.history.append(output)
        assert process.returncode == 0 or "Run again." in output, output
        self.was_interrupted = True  # the run may have read either version
        self.model_snapshots.append(copy.deepcopy(self.model))
        statistics["edits during a build"] += 1
        statistics["operations"] += 1
        self.build_and_verify()

    def resolve_local_modifications(self, random):
        self.modify_source_file(random)
        self.build_and_verify()
        if self.model.local_changes:
            action = random.choice(
                [
                    self.save_modifications,
                    self.save_modifications,
                    self.fold_modifications,
                    self.create_and_resolve_conflict,
                ]
            )
            self.history.append(action.__name__)
            action(random)
            statistics[action.__name__] += 1
            statistics["operations"] += 1
            self.build_and_verify()

    def make_changes(self, random):
        for name in random.choices(CHANGE_METHOD_NAMES, k=random.randint(1, 5)):
            self.history.append(name)
            getattr(self, name)(random)
            statistics["operations"] += 1

    def start_build(self):
        self.model_snapshots.append(copy.deepcopy(self.model))
        return self.project.start_doit("build", f"jobs={self.jobs}")

    def build_and_verify(self, check_prediction=False):
        project = self.project
        prediction = project.check_doit("why").output if check_prediction else ""
        result = project.run_doit("build", f"jobs={self.jobs}")
        self.history.append(f"build: {result.steps} compiled {result.compiled_sources}")
        assert result.exit_code == 0, result.output
        assert project.digest_artifacts(include_json=True) == self.run_clean_build()
        assert set(result.compiled_sources) <= self.get_invalidated_objects()
        assert project.check_doit("build").executed_tasks == []
        if check_prediction and not self.was_interrupted:
            definite_steps = set(re.findall(r"^(\S+) will run", prediction, re.MULTILINE))
            possible_steps = set(re.findall(r"^(\S+) may run", prediction, re.MULTILINE))
            assert set(result.executed_tasks) <= definite_steps | possible_steps, prediction
            statistics["checked predictions"] += 1
        result_paths = project.root.glob("work/demo/.state/steps/_select-package-*.json")
        selections = [json.loads(path.read_text())["value"] for path in result_paths]
        assert selections
        if any(selection["cache_entry"] is not None for selection in selections):
            statistics["builds from the package cache"] += 1  # a cache hit leaves old objects
            self.model_snapshots.append(copy.deepcopy(self.model))
        else:
            self.model_snapshots = [copy.deepcopy(self.model)]
            self.exempt_objects, self.rewritten_sources, self.was_interrupted = set(), set(), False
        statistics["checked builds"] += 1
        statistics["operations"] += 1

    def get_invalidated_objects(self):
        """Return the source file names whose objects the build is allowed to recompile."""
        current_inputs = self.model.get_object_inputs()
        previous_inputs = [model.get_object_inputs() for model in self.model_snapshots]
        changed = {
            name
            for name in current_inputs
            if any(old.get(name) != current_inputs[name] for old in previous_inputs)
        }
        if any(model.unity_size for model in (*self.model_snapshots, self.model)):
            changed = set(current_inputs)  # test_unity.py checks which groups are recompiled
        # After an interruption, the version of a rewritten file that the compiler read is unknown.
        return (
            changed
            | self.exempt_objects
            | (self.rewritten_sources if self.was_interrupted else set())
        )

    def run_clean_build(self):
        """Build the current state in a new project, and return its artifact digests."""
        clean_project = Project(self.directory / "clean", self.directory / "clean" / "cache")
        for name in ("configs", "patches"):
            if (self.project.root / name).exists():
                shutil.copytree(self.project.root / name, clean_project.root / name)
        if self.model.local_changes:
            clean_project.check_doit("source:demo")
        modified_tree = apply_change(self.model.get_recipe_tree(), self.model.local_changes)
        for path in self.model.local_changes:
            if path in modified_tree:
                (clean_project.src / path).write_text(render_file(path, modified_tree[path]))
            else:
                (clean_project.src / path).unlink()
        clean_project.check_doit("build", "ccache=false")
        digests = clean_project.digest_artifacts(include_json=True)
        shutil.rmtree(clean_project.root)
        return digests

    # Changes to the recipe.

    def update_model(self, **fields):
        """Set `fields` on the model, unless the change could conflict with a local modification."""
        before = self.model
        self.model = copy.deepcopy(before)
        vars(self.model).update(fields)
        self.history.append(fields)
        if all(
            self.is_base_stable(path, before, slots is None)
            for path, slots in before.local_changes.items()
        ):
            self.write_recipe()
        else:
            self.model = before

    def is_base_stable(self, path, extra_model=None, compare_all_slots=False):
        """Return True if all model snapshots, and `extra_model`, agree on the base of `path`.

        The base is then known wherever an interrupted run stopped. Only the "local" slot is
        compared, unless `compare_all_slots` is set or `path` is in LOCAL_FILES.
        """
        models = [*self.model_snapshots, self.model, *([extra_model] if extra_model else [])]
        versions = [model.get_recipe_tree().get(path) for model in models]
        if not compare_all_slots and path not in LOCAL_FILES:
            versions = [slots and slots["local"] + 1 for slots in versions]
        return all(version == versions[0] for version in versions)

    @register_change
    def change_upstream_version(self, random):
        path = random.choice(FIXED_FILES + OPTIONAL_FILES * 2)
        is_deleted = path in OPTIONAL_FILES and random.random() < 0.5
        change = {path: None if is_deleted else {"upstream": random.randrange(3)}}
        self.update_model(
            upstream=apply_change(self.model.upstream, change), release=random.randrange(3)
        )

    @register_change
    def change_file_read_by_cmake(self, random):
        self.update_model(number=random.randrange(3))

    @register_change
    def add_or_remove_source(self, random):
        self.update_model(extra_source=random.choice([None, 0, 1]))

    @register_change
    def edit_patch(self, random):
        paths = random.sample(FIXED_FILES + OPTIONAL_FILES, random.randint(1, 2))
        patch = {path: {"patch": random.randrange(3)} for path in paths}
        self.update_model(
            transformations=self.model.transformations | {f"p{random.randrange(3)}": patch}
        )

    @register_change
    def edit_fixup(self, random):
        self.update_model(transformations=self.model.transformations | {"fix": random.randrange(3)})

    @register_change
    def remove_patch_or_fixup(self, random):
        name = random.choice([*self.model.transformations, None])
        self.update_model(
            transformations={k: v for k, v in self.model.transformations.items() if k != name}
        )

    @register_change
    def change_define(self, random):
        self.update_model(level=random.choice([None, 1, 2]))

    @register_change
    def change_variable(self, random):
        self.update_model(flag=random.randrange(2))

    @register_change
    def change_unity_build(self, random):
        self.update_model(unity_size=random.choice([0, 3, 9]))

    @register_change
    def change_packaging(self, random):
        self.update_model(data_package=random.choice(["demo", "demo-data", "dropped"]))

    @register_change
    def change_comments_and_jobs(self, random):
        self.jobs = random.randint(1, 3)
        self.update_model(comment=self.model.comment + 1)

    def write_recipe(self):
        project, model = self.project, self.model
        archives = {".": create_tar(model.render_upstream_files(), compression="")}
        if model.extra_source is not None:
            text = render_file("extra/x.c", {"upstream": model.extra_source})
            archives["extra"] = create_tar({"x.c": text}, compression="")
        sources = []
        for destination, content in archives.items():
            digest = compute_sha256(content)
            path = self.directory / f"{digest}.tar"
            path.write_bytes(content)
            sources.append(f"- {{url: '{path.as_uri()}', sha256: {digest}, into: {destination}}}")
        prepare_items, patches = model.render_prepare_section()
        for name, text in patches.items():
            project.write_file(f"patches/demo/{name}", text)
        level = "" if model.level is None else f", LEVEL: {model.level}"
        unity = f", unity: demo, unity_size: {model.unity_size}" if model.unity_size else ""
        data_package_entry = (
            "demo-data: {files: share}\n" if model.data_package == "demo-data" else ""
        )
        project.update_recipe(
            version=f"1.{model.release}  # comment {model.comment}",
            sources="\n".join(sources),
            prepare="\n".join(prepare_items) or None,
            build=f"env: {{CC: {self.directory}/external/cc, CFLAGS: -DFLAG={model.flag}}}\n"
            f"cmake: {{defines: {{EXTERNAL: {self.directory}/external{level}}}{unity}}}",
            drop="share" if model.data_package == "dropped" else None,
            packages=data_package_entry + 'demo: {files: "**"}',
        )

    # Changes to the environment and to build outputs.

    @register_change
    def replace_external_file(self, random, name=None):
        name = name or random.choice(list(EXTERNAL_FILES))
        self.model.external[name] ^= 1
        self.history.append(name)
        self.write_external_file(name)
        self.rewritten_sources.update(["f1.c", "f2.c", "table.c"])

    def write_external_file(self, name):
        """Replace the file atomically and give it an old mtime, as a package upgrade does."""
        content, path = EXTERNAL_FILES[name][self.model.external[name]], self.directory / name
        if content is None:
            (self.directory / "external" / name).unlink(missing_ok=True)
            return
        path.write_text(content)
        if name == "library.c":
            command = "cc -c library.c && ar rcD libexternal.a library.o"
            subprocess.run(command, shell=True, cwd=self.directory, check=True)
            path = self.directory / "libexternal.a"
        path.chmod(0o755)
        os.utime(path, (10**9, 10**9))
        path.replace(self.directory / "external" / path.name)

    @register_change
    def move_or_clean_project(self, random):
        if random.random() < 0.5:
            self.project.check_doit("clean")
        else:
            moved = self.directory / f"project {len(self.history)}"
            self.project.root = self.project.root.rename(moved)
        self.exempt_all_objects()

    @register_change
    def corrupt_output(self, random):
        pattern = random.choice(
            [
                "dist/*.zst",
                "work/demo/stage/*/*/*",
                "work/demo/build/CMakeFiles/demo.dir/**/*.o",
                "work/demo/build/demo",
                "work/demo/build/generated.h",
                "work/demo/build/build.ninja",
                "work/demo/build/table.c",
                "work/demo/build/vendor-build/*",
            ]
        )
        # An output first created by an interrupted run has no recorded digest to verify against.
        if self.was_interrupted or not (paths := sorted(self.project.root.glob(pattern))):
            return
        path = random.choice(paths)
        self.history.append(path.name)
        self.exempt_objects.add(path.name.removesuffix(".o"))
        original_stat = path.stat()
        if random.random() < 0.5:
            path.unlink()
        else:
            path.write_bytes(bytes(original_stat.st_size))
            os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))

    def exempt_all_objects(self):
        paths = (*FIXED_FILES, *OPTIONAL_FILES, *LOCAL_FILES, "x.c", "main.c", "table.c")
        self.exempt_objects = {path.rpartition("/")[2] for path in paths}

    # Local modifications.

    def record_rewrite(self, path):
        sources = {"src/common.h": "f0.c", GENERATOR_INPUT: "table.c"}
        self.rewritten_sources.add(sources.get(path, path.rpartition("/")[2]))

    @register_change
    def touch_source_file(self, random):
        path = random.choice(FIXED_FILES)
        (self.project.src / path).touch()
        self.record_rewrite(path)

    @register_change
    def modify_source_file(self, random, path=None):
        value = 1 if path else random.randrange(3)
        path = path or random.choice(FIXED_FILES + OPTIONAL_FILES)
        file_path = self.project.src / path
        if not (self.is_base_stable(path) and file_path.exists()):
            return
        old = re.search(format_slot_line(path, "local", r"\d+"), file_path.read_text())[0]
        new = format_slot_line(path, "local", value)
        if path in FIXED_FILES and random.random() < 0.5:
            replace_text_preserving_mtime(file_path, old, new)
        else:  # write and rename, as editors do
            file_path.with_name("new~").write_text(file_path.read_text().replace(old, new))
            file_path.with_name("new~").replace(file_path)
        self.history.append(f"{path} local = {value}")
        self.record_rewrite(path)
        self.set_local_change(path, {"local": value})

    @register_change
    def add_or_delete_source_file(self, random):
        path = random.choice(LOCAL_FILES + OPTIONAL_FILES)
        file_path = self.project.src / path
        if not self.is_base_stable(path, compare_all_slots=True):
            return
        self.history.append(path)
        self.record_rewrite(path)
        if file_path.exists():
            file_path.unlink()
            self.set_local_change(path, None)
        elif path in LOCAL_FILES:
            slots = {"local": random.randrange(3)}
            file_path.write_text(
                render_file(path, self.model.get_recipe_tree().get(path, {}) | slots)
            )
            self.set_local_change(path, slots)

    def set_local_change(self, path, slots):
        tree = self.model.get_recipe_tree()
        self.model.local_changes[path] = slots
        if apply_change(tree, {path: slots}) == tree:
            del self.model.local_changes[path]

    @register_change
    def discard_modification(self, random):
        if self.model.local_changes:
            path = random.choice(sorted(self.model.local_changes))
            self.project.check_doit("discard:demo", f"files={path}")
            self.record_rewrite(path)
            del self.model.local_changes[path]

    def save_modifications(self, random):
        name = f"saved{len(self.history)}"
        self.project.check_doit("save:demo", f"name={name}")
        self.model.transformations[name], self.model.local_changes = self.model.local_changes, {}

    def fold_modifications(self, random):
        name = list(self.model.iterate_layers())[-1][0]
        if name is None or isinstance(self.model.transformations[name], int):
            return
        patch, local_changes = self.model.transformations[name], self.model.local_changes
        if any(
            slots is None or patch.get(path, {}) is None for path, slots in local_changes.items()
        ):
            return
        result = self.project.run_doit("fold:demo", f"name={name}")
        if "revert all of patch" not in result.output:
            assert result.exit_code == 0, result.output
            patch |= {path: patch.get(path, {}) | slots for path, slots in local_changes.items()}
            self.model.transformations[name] = self.model.transformations.pop(name)
            self.model.local_changes = {}

    def create_and_resolve_conflict(self, random):
        path = random.choice(sorted(self.model.local_changes))
        self.model.transformations[f"conflict{len(self.history)}"] = {
            path: {"local": 10 + len(self.history)}
        }
        self.write_recipe()
        before = self.project.take_snapshot("work/demo/src")
        assert path in self.project.run_expecting_failure("build")
        assert self.project.take_snapshot("work/demo/src") == before
        if random.random() < 0.5:
            self.project.check_doit("keep:demo", f"files={path}")
        else:
            self.project.check_doit("discard:demo", f"files={path}")
            del self.model.local_changes[path]


def test_each_undeclared_input_alone_reaches_the_package():
    """The random sequences are too short to change each of these without another change."""
    random = Random(SEED)
    with IncrementalBuildMachine() as machine:
        machine.build_and_verify()
        for name in sorted(EXTERNAL_FILES.keys() - {"cc", "external.h"}):
            machine.replace_external_file(random, name)
            machine.build_and_verify()
        for path in (GENERATOR_INPUT, VENDOR_SOURCE):
            machine.modify_source_file(random, path)
            machine.build_and_verify()


def test_incremental_build_matches_clean_build_and_recompiles_minimally():
    for index in range(SOAK_SEQUENCE_COUNT or 1):
        random = Random(SEED + index)
        with IncrementalBuildMachine(unity_size=9 * ((SEED + index) % 2)) as machine:
            machine.history.append(f"MLBUILD_SEED={SEED + index}")
            for _ in range(30 if SOAK_SEQUENCE_COUNT else 5):
                machine.change_and_run(random)
        print(dict(statistics), flush=True)
    assert statistics["checked builds"]
