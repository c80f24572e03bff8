package kubeadm

import (
	"context"
	"maps"
	"path"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// addPatches creates a directory with the caller's patches followed by files, and sets it in options.
// It ignores nil files, and does nothing if none remains.
func (n Node) addPatches(ctx context.Context, s upgrade.State, options *upgradeOptions, files map[string][]byte) error {
	maps.DeleteFunc(files, func(_ string, patch []byte) bool { return patch == nil })
	if len(files) == 0 {
		return nil
	}
	directory := path.Join(n.runDir(s), patchesDirectory)
	if err := n.host().RemoveAll(ctx, directory); err != nil {
		return err
	}
	if err := n.writeFiles(ctx, directory, files); err != nil {
		return err
	}
	if source := options.patchesDirectory(); source != "" {
		// kubeadm walks the tree in lexical order, so it reads this subdirectory first.
		command := host.Command{Path: "cp", Args: []string{"-RL", "--", source, path.Join(directory, "0")}}
		if _, err := n.host().Run(ctx, command); err != nil {
			return err
		}
	}
	options.Patches = &patchOptions{Directory: directory}
	return nil
}
