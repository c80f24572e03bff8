package k3s

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/k3sbootstrap"
	"github.com/quorate-go/quorate/internal/k3sconfig"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// newerFileSeconds is the age difference from which k3s treats a file as newer than its stored copy.
const newerFileSeconds = 3

// bootstrapFileNames maps each field of the bootstrap data to its file in the server's directory.
var bootstrapFileNames = map[string]string{
	"ServerCA": "tls/server-ca.crt", "ServerCAKey": "tls/server-ca.key",
	"ClientCA": "tls/client-ca.crt", "ClientCAKey": "tls/client-ca.key",
	"RequestHeaderCA": "tls/request-header-ca.crt", "RequestHeaderCAKey": "tls/request-header-ca.key",
	"ETCDServerCA": "tls/etcd/server-ca.crt", "ETCDServerCAKey": "tls/etcd/server-ca.key",
	"ETCDPeerCA": "tls/etcd/peer-ca.crt", "ETCDPeerCAKey": "tls/etcd/peer-ca.key",
	"ServiceKey": "tls/service.key", "PasswdFile": "cred/passwd", "IPSECKey": "cred/ipsec.psk",
	"EncryptionConfig": "cred/encryption-config.json", "EncryptionHash": "cred/encryption-state.json",
}

type bootstrapFile struct {
	Timestamp time.Time
	Content   []byte
}

// checkBootstrapData predicts the server's next start: whether its token decrypts the bootstrap data, and how
// that data compares with its files. fetchValue reads a key of the datastore, and returns nil if there is none.
func checkBootstrapData(
	ctx context.Context, name string, h host.Host, installation *k3sconfig.Installation, fetchValue func(key string) ([]byte, error),
) (upgrade.Findings, error) {
	token, source, err := installation.ReadToken(ctx, h)
	if err != nil {
		return nil, fmt.Errorf("read the token of %s: %w", name, err)
	}
	// Old releases encrypted with the entire token or with an empty passphrase, and k3s migrates such data.
	for _, passphrase := range []string{k3sbootstrap.ExtractPassword(token), token, ""} {
		value, err := fetchValue(k3sbootstrap.ComputeKey(passphrase))
		if err != nil {
			return nil, err
		}
		if bytes.Count(value, []byte(":")) > 1 {
			return upgrade.Findings{{
				Severity: upgrade.Warning, Reason: ReasonBootstrapConflict, Subject: name,
				Message: "the bootstrap data has an unknown format, and was not compared with the server's files",
			}}, nil
		}
		if plaintext, err := k3sbootstrap.Decrypt(passphrase, string(value)); err == nil {
			return compareBootstrapFiles(ctx, name, h, installation, plaintext)
		}
	}
	return upgrade.Findings{{
		Severity: upgrade.Critical, Class: upgrade.Failed, Reason: datastore.ReasonTokenMismatch, Subject: name,
		Message: "the token in " + source + " does not decrypt the bootstrap data, so the server would not start again",
		Hint:    "configure the current token; k3s token rotate changes no configuration",
	}}, nil
}

// decodeBootstrapData also accepts the oldest format, which has no timestamps.
func decodeBootstrapData(plaintext []byte) (map[string]bootstrapFile, error) {
	var files map[string]bootstrapFile
	if json.Unmarshal(plaintext, &files) == nil {
		return files, nil
	}
	var contents map[string][]byte
	if json.Unmarshal(plaintext, &contents) != nil {
		return nil, upgrade.Invalidf(ReasonBootstrapConflict, "the decrypted bootstrap data is not valid JSON")
	}
	files = map[string]bootstrapFile{}
	for field, content := range contents {
		files[field] = bootstrapFile{Content: content}
	}
	return files, nil
}

func compareBootstrapFiles(
	ctx context.Context, name string, h host.Host, installation *k3sconfig.Installation, plaintext []byte,
) (upgrade.Findings, error) {
	files, err := decodeBootstrapData(plaintext)
	if err != nil {
		return nil, err
	}
	usesEncryption := installation.IsEnabled("secrets-encryption") || installation.Program == k3sconfig.RKE2
	var newerPaths, rotatedPaths []string
	for _, field := range slices.Sorted(maps.Keys(files)) {
		fileName, isKnown := bootstrapFileNames[field]
		if !isKnown || strings.HasPrefix(field, "Encryption") && !usesEncryption {
			continue
		}
		filePath := installation.ServerPath(fileName)
		content, err := host.ReadFile(ctx, h, filePath, maxServerFileSize)
		if errors.Is(err, fs.ErrNotExist) || err == nil && bytes.Equal(content, files[field].Content) {
			continue // The server recreates a missing file from the datastore.
		}
		file, statErr := h.Stat(ctx, filePath)
		switch {
		case err != nil || statErr != nil:
			return nil, errors.Join(err, statErr)
		case file.ModTime.IsZero() || file.ModTime.Unix()-files[field].Timestamp.Unix() >= newerFileSeconds:
			newerPaths = append(newerPaths, filePath)
		case strings.HasPrefix(fileName, "tls/"):
			rotatedPaths = append(rotatedPaths, filePath)
		}
	}
	return reportBootstrapDifferences(name, newerPaths, rotatedPaths), nil
}

func reportBootstrapDifferences(name string, newerPaths, rotatedPaths []string) (findings upgrade.Findings) {
	if len(newerPaths) > 0 {
		findings = append(findings, upgrade.Finding{
			Severity: upgrade.Critical, Class: upgrade.Invalid, Reason: ReasonBootstrapConflict, Subject: name,
			Message: "the server would not start again, at any version, because these files differ from the bootstrap data " +
				"and are newer: " + strings.Join(newerPaths, ", "),
			Hint: "move the files away and restart the server, which restores them; to change a CA, use k3s certificate rotate-ca",
		})
	}
	if len(rotatedPaths) > 0 {
		findings = append(findings, upgrade.Finding{
			Severity: upgrade.Critical, Class: upgrade.Invalid, Reason: ReasonRotationPending, Subject: name,
			Message: "a rotation is pending, and the server's next start replaces " + strings.Join(rotatedPaths, ", "),
			Hint:    "finish the rotation first: restart every server, and then every agent, at its current version",
		})
	}
	return findings
}

// mergeFindings is [steputil.MergeFindings], with the findings of acceptedRisks reduced to warnings.
func mergeFindings(done upgrade.Decision, findings upgrade.Findings, err error, acceptedRisks []upgrade.Reason) (upgrade.Decision, error) {
	for i := range findings {
		if slices.Contains(acceptedRisks, findings[i].Reason) {
			findings[i].Severity = upgrade.Warning
		}
	}
	return steputil.MergeFindings(done, findings, err)
}
