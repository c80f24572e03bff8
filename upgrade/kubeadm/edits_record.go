package kubeadm

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// keptEdits is a node's record of kept edits. It maps each name to the digest of the configured
// value that the edit overrides, so that a later change of that value is not silently ignored.
type keptEdits map[string]string

func (e edit) configuredDigest() string {
	return fmt.Sprintf("%.4x", sha256.Sum256([]byte(formatJSON(e.configured))))
}

// belongsInRecord reports whether later upgrades need the record to keep the edit.
func (e edit) belongsInRecord() bool { return e.disposition == editKept && !e.isInherent }

func changesRecord(edits []edit) bool {
	return slices.ContainsFunc(edits, func(e edit) bool { return e.belongsInRecord() != e.isRecorded })
}

// loadKeptEdits returns an empty record if the node has none.
func (n Node) loadKeptEdits(ctx context.Context) (keptEdits, error) {
	record := keptEdits{}
	text, err := host.ReadFile(ctx, n.host(), keptEditsFile, maxFileSize)
	if errors.Is(err, fs.ErrNotExist) {
		return record, nil
	} else if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(text, &record); err != nil || record == nil {
		return nil, upgrade.BadInput("expected a JSON object with string values").
			On(keptEditsFile).WithHint("delete the file, and keep the edits again")
	}
	return record, nil
}

// saveKeptEdits updates the record for the given edits, and preserves its other entries. It is idempotent.
func (n Node) saveKeptEdits(ctx context.Context, edits []edit) error {
	if !changesRecord(edits) {
		return nil
	}
	record, err := n.loadKeptEdits(ctx)
	if err != nil {
		return err
	}
	for _, e := range edits {
		if delete(record, e.name()); e.belongsInRecord() {
			record[e.name()] = e.configuredDigest()
		}
	}
	return n.writeFiles(ctx, path.Dir(keptEditsFile), map[string][]byte{path.Base(keptEditsFile): []byte(formatJSON(record) + "\n")})
}
