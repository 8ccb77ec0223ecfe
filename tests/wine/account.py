"""A Windows user under Wine, who has Python and PowerShell, a folder of wheels, and no network."""

import json
import shutil
from pathlib import PureWindowsPath

from ci.wine.console import Console
from ci.wine.prefix import USER

WHEELS = PureWindowsPath(r"C:\wheels")
PROFILE = PureWindowsPath(r"C:\users", USER)
HOME = PROFILE / r"AppData\Local\trainready"
LAUNCHER = HOME / r"bin\trainready.exe"
WORK = PROFILE / "Mes données"


class Account:
    def __init__(self, prefix):
        self.prefix = prefix
        self.home, self.work = prefix.host_path(HOME), prefix.host_path(WORK)
        self.env = {
            "TRAINREADY_MIRROR": str(WORK / "empty mirror"),
            "PIP_FIND_LINKS": str(WHEELS),
            "PIP_NO_INDEX": "1",
            "UV_FIND_LINKS": str(WHEELS),
            "UV_CONFIG_FILE": str(WORK / "uv.toml"),
            "UV_PYTHON_DOWNLOADS": "never",
            "HF_HUB_OFFLINE": "1",
            "TERM": "dumb",  # no spinners, which are slow in Wine's console and fill a failure's report
        }

    def reset(self):
        """Removes what an earlier run left."""
        for folder in (self.home, self.work):
            shutil.rmtree(folder, ignore_errors=True)
        self.prefix.run("reg", "delete", r"HKCU\Environment", "/v", "Path", "/f")
        self.prefix.run("reg", "delete", r"HKCU\Software\trainready", "/f")
        (self.work / "empty mirror").mkdir(parents=True)
        (self.work / "uv.toml").write_text("no-index = true\n")

    def run(self, *arguments, program=LAUNCHER, status=0, **variables):
        done = self.prefix.run(program, *arguments, cwd=self.work, env=self.env | variables)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, f"{done.stdout}\n{done.stderr}"
        return done

    def json(self, name, *arguments, **options):
        return json.loads(self.run(name, "--json", *arguments, **options).stdout)

    def start(self, *arguments, program=LAUNCHER, **variables):
        return Console(self.prefix, program, *arguments, cwd=self.work, env=self.env | variables)

    def powershell(self, *arguments, status=0, **variables):
        """Runs PowerShell on a console, and returns its output."""
        console = self.start("-NoProfile", *arguments, program="pwsh", **variables)
        assert console.wait() == status, console.text
        return console.text

    def install(self, wheel, *options):
        """Runs install.ps1 with that wheel as the manager, and returns what it showed."""
        source = str(WORK / wheel.relative_to(self.work))
        return self.powershell("-File", "install.ps1", "-Yes", *options, TRAINREADY_SOURCE=source)

    def stored_path(self):
        """Returns the account's PATH, as the registry holds it."""
        script = (
            "import json, winreg\n"
            "key = winreg.OpenKey(winreg.HKEY_CURRENT_USER, 'Environment')\n"
            "print(json.dumps(winreg.QueryValueEx(key, 'Path')[0]))"
        )
        return json.loads(self.run("-c", script, program="python").stdout)
