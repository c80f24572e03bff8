package kubeadm

import (
	"context"
	"fmt"
	"path"
	"strings"
	"time"
	"unicode"

	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	tmpfilesDirectory = "/etc/tmpfiles.d"
	// minAgeBySystemd is the first systemd version in which a rule can select the timestamp that determines the age.
	minAgeBySystemd = 249
)

// tmpfilesPathEscaper escapes a literal path for a quoted field of tmpfiles.d. systemd first removes C-style escapes,
// then expands %-specifiers, and then matches the result as a glob, so a glob character needs two backslashes.
var tmpfilesPathEscaper = strings.NewReplacer(
	`"`, `\"`, `%`, `%%`, `\`, `\\\\`, `*`, `\\*`, `?`, `\\?`, `[`, `\\[`, `]`, `\\]`, `{`, `\\{`, `}`, `\\}`)

func getTmpfilesRulePath(runDirectory string) string {
	return path.Join(tmpfilesDirectory, fmt.Sprintf(tmpfilesRuleFormat, path.Base(runDirectory)))
}

// writeTmpfilesRule makes the daily systemd-tmpfiles-clean.timer delete the snapshots in runDirectory when they are
// older than snapshotRetention. It is best effort: it does nothing on a node without systemd-tmpfiles or without a
// writable tmpfilesDirectory, or for a path with control characters. Only a connection error is returned.
func (n Node) writeTmpfilesRule(ctx context.Context, runDirectory string) error {
	output, err := n.host().Run(ctx, host.Command{Path: "systemd-tmpfiles", Args: []string{"--version"}})
	if err == nil && !strings.ContainsFunc(runDirectory, unicode.IsControl) {
		var systemdVersion int
		_, _ = fmt.Sscanf(string(output), "systemd %d", &systemdVersion) // Zero selects the syntax of all versions.
		rule := formatTmpfilesRule(runDirectory, systemdVersion)
		err = n.host().WriteFile(ctx, getTmpfilesRulePath(runDirectory), strings.NewReader(rule), host.WriteOptions{Mode: 0o644})
	}
	if host.Answered(err) {
		return nil
	}
	return err
}

// formatTmpfilesRule returns the tmpfiles.d configuration for runDirectory and the subdirectories of its hops.
//
// An "e" line deletes all old files below a directory, and no line type applies an age to a single file. The backup
// manifests, and any etcd data that an operator has restored into the directory, must stay. So "x" lines exclude every
// name except snapshotFile.
func formatTmpfilesRule(runDirectory string, systemdVersion int) string {
	age := fmt.Sprintf("%dd", snapshotRetention/(24*time.Hour))
	if systemdVersion >= minAgeBySystemd {
		age = "m:" + age // By default a read also resets the age, so a nightly backup would preserve the file for ever.
	}
	var rule strings.Builder
	fmt.Fprintf(&rule, "# Deletes the etcd snapshots of a Kubernetes upgrade. The x lines exclude every name except %s.\n", snapshotFile)
	escaped := tmpfilesPathEscaper.Replace(runDirectory)
	for _, directory := range []string{escaped, escaped + "/v1.*"} {
		for _, pattern := range listComplementGlobs(snapshotFile) {
			fmt.Fprintf(&rule, "x \"%s/%s\"\n", directory, pattern)
		}
		fmt.Fprintf(&rule, "e \"%s\" - - - %s\n", directory, age)
	}
	return rule.String()
}

// listComplementGlobs returns globs that together match every file name except name: hidden names, longer names,
// prefixes of name, and names that differ from it at some index. name must be ASCII without glob characters.
func listComplementGlobs(name string) []string {
	globs := []string{".*", name + "?*"}
	for index, character := range name {
		globs = append(globs, fmt.Sprintf("%s[!%c]*", name[:index], character))
		if index > 0 {
			globs = append(globs, name[:index])
		}
	}
	return globs
}
