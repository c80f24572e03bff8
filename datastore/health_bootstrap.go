package datastore

import (
	"bytes"
	"context"
	"fmt"
	"strings"

	"github.com/quorate-go/quorate/internal/k3sbootstrap"
)

type rowVersion struct{ id, deleted int64 }

// queryBootstrapVersions returns the latest row of each key under [k3sbootstrap.Prefix].
func (o *observer) queryBootstrapVersions(ctx context.Context) (map[string]rowVersion, error) {
	// Both bounds end in a letter, so the range is also correct under a collation that ignores slashes.
	const query = `SELECT name, id, COALESCE(deleted, 0) FROM kine WHERE name > '/bootstrap' AND name < '/bootstraq'`
	latestByKey := map[string]rowVersion{}
	var key string
	var version rowVersion
	err := o.forEachRow(ctx, query, func() error {
		if strings.HasPrefix(key, k3sbootstrap.Prefix) && version.id > latestByKey[key].id {
			latestByKey[key] = version
		}
		return nil
	}, &key, &version.id, &version.deleted)
	return latestByKey, err
}

func (o *observer) probeBootstrap(ctx context.Context) error {
	if err := o.requireNameIndex(); err != nil {
		return err
	}
	latestByKey, err := o.queryBootstrapVersions(ctx)
	if err != nil {
		return err
	}
	passphraseByKey := map[string]string{}
	if password, err := parseTokenPassword(o.opts.Token); err == nil {
		// Old k3s releases used the entire token or an empty passphrase, and k3s migrates such data.
		for _, passphrase := range []string{password, trimInput(o.opts.Token), ""} {
			passphraseByKey[k3sbootstrap.ComputeKey(passphrase)] = passphrase
		}
	}
	var bootstrap Bootstrap
	var tokenMatches bool
	for key, version := range latestByKey {
		if version.deleted != 0 {
			continue
		}
		bootstrap.Keys++
		var value []byte
		if err := o.queryRow(ctx, fmt.Sprintf(`SELECT value FROM kine WHERE id = %d`, version.id), &value); ignoreNoRows(err) != nil {
			return err
		}
		bootstrap.Locked = bootstrap.Locked || len(value) == 0
		if passphrase, ok := passphraseByKey[key]; ok {
			// A lock and a value in an unknown format cannot be decrypted, so the matching key is sufficient.
			isOpaque := len(value) == 0 || bytes.Count(value, []byte(":")) > 1
			_, decryptErr := k3sbootstrap.Decrypt(passphrase, string(value))
			tokenMatches = tokenMatches || isOpaque || decryptErr == nil
		}
	}
	bootstrap.TokenMismatch = bootstrap.Keys > 0 && o.opts.Token != "" && !tokenMatches
	o.Bootstrap = &bootstrap
	return nil
}
