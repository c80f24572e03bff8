package datastore_test

import (
	"bytes"
	"compress/gzip"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func assertFinding(t *testing.T, input string, findings upgrade.Findings, reason upgrade.Reason, cause string) {
	t.Helper()
	if !findings.Has(reason) || !strings.Contains(findings.String(), cause) {
		t.Errorf("%.60q: got %s, expected %s and %q", input, findings, reason, cause)
	}
}

func encodeUTF16(text string) string {
	return "\xff\xfe" + strings.Join(strings.Split(text, ""), "\x00") + "\x00"
}

func TestCheck_TokenInputFormats(t *testing.T) {
	t.Parallel()
	f, short := newSQLiteStore(t), strings.Repeat("5e", 16)
	full := "K10" + strings.Repeat("ab", 32) + "::server:" + short
	f.startKine().PutBootstrap(t, short)
	check := func(token string) upgrade.Findings {
		opts := lenientOptions
		opts.Token = token
		findings := f.checkHealth(opts)
		if strings.Contains(findings.String(), short) {
			t.Errorf("output contains the token: %s", findings)
		}
		return findings
	}
	for _, token := range []string{short, full} {
		for _, inputFormat := range []string{"%s", "%s\n", "%s\r\n\r\n", "\ufeff%s\r\n", "\n\t%s \u00a0", `"%s"`, "'%s'\n"} {
			kinetest.AssertFindings(t, check(fmt.Sprintf(inputFormat, token)))
		}
		for text, cause := range map[string]string{
			"K3S_TOKEN=" + token:               "name of a variable",
			"export K3S_TOKEN=" + token:        "name of a variable",
			`token: "` + token + `"`:           "name of a variable",
			"--token " + token:                 "or flag",
			"# production\n" + token:           "line break",
			token[:20] + "\n" + token[20:]:     "line break",
			token + "\u200b":                   "invisible",
			encodeUTF16(token):                 "UTF-16",
			token + strings.Repeat(" ", 1<<14): "at most 16384 bytes",
		} {
			assertFinding(t, text, check(text), upgrade.ReasonBadInput, cause)
		}
	}
	for text, cause := range map[string]string{
		`"` + full:                              "unmatched quote",
		full + `"`:                              "unmatched quote",
		"“" + full + "”":                        "unmatched quote",
		full + " # production":                  "comment",
		"\r\n":                                  "no password",
		full[:67] + "::abcdef.0123456789abcdef": "no password",
	} {
		assertFinding(t, text, check(text), upgrade.ReasonBadInput, cause)
	}
}

// With valid files the check reaches the listener, which closes the connection, so the reason is Unreachable.
func TestCheck_TLSFileFormats(t *testing.T) {
	t.Parallel()
	privateKey, dir := testutil.Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)), t.TempDir()
	der := testutil.Must(x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, privateKey.Public(), privateKey))
	cert := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
	key := string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: testutil.Must(x509.MarshalPKCS8PrivateKey(privateKey))}))
	listener := testutil.Must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_ = conn.Close()
		}
	}()
	files := datastore.TLSFiles{CA: filepath.Join(dir, "ca"), Cert: filepath.Join(dir, "cert"), Key: filepath.Join(dir, "key")}

	for _, form := range []string{"postgres://u@%s/d", "mysql://u@tcp(%s)/d"} {
		store := openStoreWithTLS(fmt.Sprintf(form, listener.Addr()), files)
		for path, valid := range map[string]string{files.CA: cert, files.Cert: cert, files.Key: key} {
			check := func(text string) upgrade.Findings {
				testutil.Must(0, errors.Join(os.WriteFile(files.CA, []byte(cert), 0o600), os.WriteFile(files.Cert, []byte(cert), 0o600),
					os.WriteFile(files.Key, []byte(key), 0o600), os.WriteFile(path, []byte(text), 0o600)))
				return datastore.Check(t.Context(), store, lenientOptions)
			}
			for _, text := range []string{
				valid, strings.ReplaceAll(valid, "\n", "\r\n"), strings.TrimSpace(valid), "Bag Attributes\n\n" + valid + "\n# end\n",
			} {
				kinetest.AssertFindings(t, check(text), datastore.ReasonUnreachable)
			}
			expectedCauseByContent := map[string]string{
				"\ufeff" + valid:                             ": file is not plain PEM",
				encodeUTF16(valid):                           ": file is not plain PEM",
				strings.ReplaceAll(valid, "\n", " "):         ": file is not plain PEM",
				strings.ReplaceAll("\n"+valid, "\n", "\n  "): ": file is not plain PEM",
				strings.ReplaceAll(valid, "\n", `\n`):        ": file contains a PEM block that is not base64",
				valid[:len(valid)/2]:                         ": file contains a truncated PEM block",
				string(der):                                  ": file contains no PEM block; convert",
				"":                                           ": file contains no PEM block; convert",
				strings.Replace(cert+key, valid, "", 1):      ": file contains no PEM block of type",
				valid + strings.Repeat("\n", 1<<20):          " is not a regular file of at most 1 MiB",
			}
			if valid == key {
				encrypted := pem.EncodeToMemory(&pem.Block{Type: "ENCRYPTED PRIVATE KEY", Bytes: der})
				expectedCauseByContent[string(encrypted)] = ": file contains an encrypted key"
			}
			for text, cause := range expectedCauseByContent {
				assertFinding(t, text, check(text), datastore.ReasonTLS, path+cause)
			}
		}
	}
}

func TestVerifyBackup_IdentifiesOtherFileTypes(t *testing.T) {
	t.Parallel()
	valid, path := string(testutil.Must(os.ReadFile(format1Backup))), filepath.Join(t.TempDir(), "backup")
	var compressed bytes.Buffer
	w := gzip.NewWriter(&compressed)
	testutil.Must(w.Write([]byte(valid)))
	testutil.Must(0, w.Close())
	for text, cause := range map[string]string{
		"":                                      "is empty",
		compressed.String():                     "decompress it",
		"\ufeff" + valid:                        "saved as text",
		encodeUTF16(valid):                      "saved as text",
		strings.ReplaceAll(valid, "\n", "\r\n"): "line endings",
		valid + "\n":                            "trailer is truncated or corrupt",
		"-- MySQL dump 10.13\n":                 "does not start with the backup header",
		string(testutil.Must(os.ReadFile(newPopulatedStore(t).path))): "is a SQLite database",
	} {
		testutil.Must(0, os.WriteFile(path, []byte(text), 0o600))
		_, err := datastore.VerifyBackup(t.Context(), path)
		if !errors.Is(err, datastore.ReasonBackupDamaged) || !strings.Contains(err.Error(), cause) {
			t.Errorf("%.40q: got %v, expected %q", text, err, cause)
		}
	}
}
