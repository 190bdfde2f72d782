package e2e

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/plait-net/plait/test/lab"
)

// checkAsNobody runs "plaitd check" among some files, without privileges or a network, and with "mtu: 1400" as its input.
func checkAsNobody(t *testing.T, files map[string]string, args string) (output string, status int) {
	t.Helper()
	const nobody = 65534
	dir := t.TempDir()
	lab.Must(t, os.Chmod(filepath.Dir(dir), 0o755))
	for name, text := range files {
		lab.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	// The lab's programs are in a directory of root's, so the process gets this one as an open file.
	program, err := os.Open(lab.Program("plaitd"))
	lab.Must(t, err)
	defer program.Close()

	command := exec.Command("/proc/self/fd/3", append([]string{"check"}, strings.Fields(args)...)...)
	command.ExtraFiles = []*os.File{program}
	command.Dir = dir
	command.Stdin = strings.NewReader("mtu: 1400")
	command.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWNET,
		Credential: &syscall.Credential{Uid: nobody, Gid: nobody},
	}
	out, err := command.CombinedOutput()
	if _, exited := errors.AsType[*exec.ExitError](err); !exited {
		lab.Must(t, err)
	}
	return string(out), command.ProcessState.ExitCode()
}

func TestCheckCommandJudgesFilesWithoutRoot(t *testing.T) {
	t.Parallel()
	files := map[string]string{
		"good.yaml": "clusterCIDR: [10.244.0.0/16]\r\n",
		"bad.yaml":  "clusterCIDR: [10.244.0.0/24]\nmasqerade: no\ntunnel: ipip\n",
		"nodes.yaml": "- {name: east, address: 192.0.2.11, subnets: [10.244.0.0/24]}\n" +
			"- {name: WEST-01, address: 192.0.2.12, subnets: [10.244.2.0/24]}\n",
	}
	for args, want := range map[string]struct {
		status int
		output string
	}{
		"--config good.yaml --nodes-file nodes.yaml --node-name west-01": {0,
			"good.yaml: ok, 1 setting and 0 profiles\nnodes.yaml: ok, 2 nodes\n"},
		"--config -": {0, "stdin: ok, 1 setting and 0 profiles\n"},
		"--nodes-file nodes.yaml --show": {0, `nodes.yaml: ok, 2 nodes
    node "east": subnets [10.244.0.0/24], address 192.0.2.11
    node "WEST-01": subnets [10.244.2.0/24], address 192.0.2.12
`},
		"--config bad.yaml --nodes-file nodes.yaml --node-name eats": {1, `bad.yaml:2: unknown key "masqerade" in the file
    hint: the nearest is "masquerade"
bad.yaml:3: tunnel cannot be "ipip"
    hint: it must be one of vxlan, gre, geneve
nodes.yaml: no node is named "eats"
    hint: the closest names are "east", "WEST-01"
nodes.yaml:2: node "WEST-01": its subnet 10.244.2.0/24 lies outside the cluster CIDR [10.244.0.0/24]
    hint: take one from within, or add to clusterCIDR
plaitd: found 4 faults
`},
		"--config - --cluster-cidr 10.244.2.0/24 --nodes-file nodes.yaml": {1, `stdin: ok, 1 setting and 0 profiles
nodes.yaml:1: node "east": its subnet 10.244.0.0/24 lies outside the cluster CIDR [10.244.2.0/24]
    hint: take one from within, or add to clusterCIDR
plaitd: found 1 fault
`},
		"--config none.yaml": {1, `none.yaml: no such file or directory
    hint: give the path of a file that this user may read
plaitd: found 1 fault
`},
		"":          {2, "plaitd: give --config, --nodes-file or both\n"},
		"good.yaml": {2, "plaitd: \"good.yaml\" needs a flag before it, such as --config or --nodes-file\n"},
	} {
		output, status := checkAsNobody(t, files, args)
		if diff := cmp.Diff(want.output, output); diff != "" || status != want.status {
			t.Errorf("check %s ends with %d, want %d:\n%s", args, status, want.status, diff)
		}
	}
}

func TestCheckCommandPrintsFilesAsText(t *testing.T) {
	t.Parallel()
	const steer = `"\u001b[2J\u009b0m\rforged\nline"`
	files := map[string]string{
		"\x1b[1m.yaml": strings.ReplaceAll(`{X: 1, tunnel: X, profiles: [{name: X, nodeSelector: {X: X}}]}`, "X", steer),
		"nodes.yaml":   strings.ReplaceAll(`[{name: X, address: X, subnets: X, mac: X}, {name: X}]`, "X", steer),
	}
	output, status := checkAsNobody(t, files, "--show --config \x1b[1m.yaml --nodes-file nodes.yaml --node-name east")
	lab.Must(t, lab.Holds(output, `tunnel cannot be "\x1b[2J\u009b0m\rforged\nline"`))
	if status != 1 || strings.ContainsAny(output, "\x1b\u009b\r") || strings.Contains(output, "\nline") {
		t.Errorf("it ends with %d and prints %q", status, output)
	}
}

func TestCheckCommandFailsWhenItsPipeIsEmpty(t *testing.T) {
	t.Parallel()
	out, err := exec.Command(lab.Program("plaitd"), "check", "--config", "-").CombinedOutput()
	mustFail(t, err, "exit status 1")
	lab.Must(t, lab.Holds(string(out), "stdin: it is empty"))
}
