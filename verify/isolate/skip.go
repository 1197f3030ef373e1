package isolate

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// reportSkipped says that none of the package's tests ran, and why.
//
// Without -v, the go command hides the output of a package that exits with 0.
// Two things get past that: the warning that it turns into "[no tests to run]"
// behind the package's "ok", and a line written to its own standard error.
func reportSkipped(cause error) {
	fmt.Fprintln(os.Stderr, "testing: warning: no tests to run")
	fmt.Fprintln(os.Stderr, "SKIP:", Explain(cause, "make test"))

	name := strings.TrimSuffix(filepath.Base(os.Args[0]), ".test")
	tellGoCommand(fmt.Sprintf("SKIP\t%s: all tests were skipped, as %v; -v says what to do\n", name, ErrForbidden))
}

// tellGoCommand writes to the standard error of the parent process, if that is
// the go command and writes to a terminal or a pipe. In a regular file, the go
// command's next line would overwrite ours.
func tellGoCommand(line string) {
	parent := fmt.Sprint("/proc/", os.Getppid())
	if command, err := os.ReadFile(parent + "/comm"); err != nil || string(command) != "go\n" {
		return
	}
	stderr, err := os.OpenFile(parent+"/fd/2", os.O_WRONLY, 0)
	if err != nil {
		return
	}
	defer stderr.Close()
	if info, err := stderr.Stat(); err == nil && !info.Mode().IsRegular() {
		fmt.Fprint(stderr, line)
	}
}
