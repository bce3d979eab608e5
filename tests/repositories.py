"""Local git repositories whose submodules are added without network access."""

import os
import subprocess

_ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{role}_NAME": "test" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "test@example.org" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_DATE": "2020-01-01T00:00:00Z" for role in ("AUTHOR", "COMMITTER")},
}


def run_git(directory, *args):
    result = subprocess.run(
        ["git", *args], cwd=directory, env=_ENVIRONMENT, check=True, capture_output=True, text=True
    )
    return result.stdout.strip()


class Repository:
    def __init__(self, path, files=None, submodules=None, tag=None):
        self.path = path
        self.url = path.as_uri()
        self.submodules = {}
        path.mkdir(parents=True)
        run_git(path, "init", "--quiet", "--template=", "--initial-branch=main")
        self.commit(files or {"README": path.name}, submodules, tag)

    def commit(self, files=None, submodules=None, tag=None):
        """Commit `files` and `submodules`, optionally create `tag`, and return the commit hash.

        `files` maps paths to text. Text that starts with "#!" creates an executable, "->TARGET"
        creates a symlink, and None deletes the file. `submodules` maps paths to
        (repository, URL for .gitmodules).
        """
        for name, text in (files or {}).items():
            path = self.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            if text is not None and text.startswith("->"):
                path.symlink_to(text[2:])
            elif text is not None:
                path.write_text(text)
                path.chmod(0o755 if text.startswith("#!") else 0o644)
        self.submodules |= {
            p: (repository.head, url) for p, (repository, url) in (submodules or {}).items()
        }
        gitlink_args = []
        for path, (commit, _) in self.submodules.items():
            (self.path / path).mkdir(parents=True, exist_ok=True)
            gitlink_args += ["--cacheinfo", f"160000,{commit},{path}"]
        if gitlink_args:
            sections = (
                f'[submodule "{path}"]\n\tpath = {path}\n\turl = {url}\n'
                for path, (_, url) in self.submodules.items()
            )
            (self.path / ".gitmodules").write_text("".join(sections))
            run_git(self.path, "update-index", "--add", *gitlink_args)
        run_git(self.path, "add", "--all", "--force")
        run_git(self.path, "commit", "--quiet", "--allow-empty", "--message=change")
        if tag:
            run_git(self.path, "tag", "--force", "--annotate", "--message=tag", tag)
        self.head = run_git(self.path, "rev-parse", "HEAD")
        return self.head
