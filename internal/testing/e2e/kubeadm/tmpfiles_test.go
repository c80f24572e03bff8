package kubeadm_test

import (
	"fmt"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// testTmpfilesRule applies the rule that Render writes with the real systemd-tmpfiles. The state directory has every
// character that the rule must escape.
func testTmpfilesRule(t *testing.T, n *lab.Node) {
	const ruleDirectory, day = "/etc/tmpfiles.d", 24 * time.Hour
	n.Run(t, "mkdir", "-p", ruleDirectory)
	recipe := kubeadm.Node{Host: n.Host(), Options: newRecipeOptions(t, n)}
	recipe.StateDir = `/var/lib/a b%h*?[c]{d,e}\f"g'ü`
	testutil.NoError(t, upgrade.Run(t.Context(), kubeadm.Render{Node: recipe}))
	runID := strings.TrimSpace(n.Run(t, "ls", recipe.StateDir))
	runDirectory := path.Join(recipe.StateDir, runID)

	snapshots := []string{"etcd.db", "v1.36.8/etcd.db"}
	others := []string{
		".hidden", "e", "etcd", "etcd.d", "etcd.db.keep", "etcd.dx", "etcd-0123456789ab.yaml", "member/snap/db", "restored/etcd.db",
		"v1.36.8/rendered/etcd.yaml", "v1.36.8/upgrade.json",
	}
	for _, file := range slices.Concat(snapshots, others) {
		n.Run(t, "install", "-D", "/dev/null", path.Join(runDirectory, file))
	}
	listFiles := func() []string {
		return slices.Sorted(slices.Values(strings.Fields(n.Run(t, "find", runDirectory, "-type", "f", "-printf", `%P\n`))))
	}
	// Only the modification time is set, so the recent access time must not preserve a snapshot.
	cleanAtAge := func(age time.Duration) []string {
		n.Run(t, "find", runDirectory, "-exec", "touch", "-m", "-d", fmt.Sprint("@", time.Now().Add(-age).Unix()), "{}", "+")
		n.Run(t, "systemd-tmpfiles", "--clean", path.Join(ruleDirectory, "quorate-"+runID+".conf"))
		return listFiles()
	}
	before := listFiles()
	expectEqual(t, "the files after 29 days", before, cleanAtAge(29*day))
	expected := slices.DeleteFunc(before, func(file string) bool { return slices.Contains(snapshots, file) })
	expectEqual(t, "the files after 31 days", expected, cleanAtAge(31*day))
}
