package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

const (
	// envOVS names the series of Open vSwitch that the lab must run, such as "3.1".
	// Without it the lab takes whichever the machine has.
	envOVS = "PLAIT_LAB_OVS"
	// imageOVS is the series in Plait's image. It comes from the cache, and any other from the machine.
	imageOVS = "3.5"
)

// selectOVS puts the Open vSwitch that was asked for on PATH, and returns an error if another would run.
func selectOVS(cache string) error {
	series := os.Getenv(envOVS)
	if series == "" {
		return nil
	}
	if series == imageOVS {
		programs := filepath.Join(cache, "plait", "debian13", "ovs")
		if err := os.Setenv("PATH", programs+":"+os.Getenv("PATH")); err != nil {
			return err
		}
	}
	version, err := OVSVersion()
	if err != nil {
		return err
	}
	if !strings.HasPrefix(version, series+".") {
		const advice = `"test/tools.sh debian13" provides ` + imageOVS + "; any other must be the machine's own"
		return fmt.Errorf("%s is %s, but ovs-vswitchd is %s (%s)", envOVS, series, version, advice)
	}
	return nil
}

// OVSVersion returns the version of the lab's ovs-vswitchd, such as "3.5.0".
func OVSVersion() (string, error) {
	out, err := exec.Command("ovs-vswitchd", "--version").Output()
	if err != nil {
		return "", fmt.Errorf("ask ovs-vswitchd for its version: %w%s", err, hint(err))
	}
	firstLine, _, _ := strings.Cut(string(out), "\n")
	return firstLine[strings.LastIndex(firstLine, " ")+1:], nil
}
