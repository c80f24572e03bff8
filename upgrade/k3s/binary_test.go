package k3s

import (
	"strings"
	"testing"
)

const testDigest = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"

func TestParseDigest_AcceptsChecksumFormats(t *testing.T) {
	otherDigest := strings.Repeat("0", 64)
	checksumFile := otherDigest + "  k3s-airgap-images-amd64.tar\n" + testDigest + "  k3s\n" + otherDigest + "  k3s-arm64\n"
	for name, text := range map[string]string{
		"digest":                testDigest,
		"uppercase":             strings.ToUpper(testDigest),
		"BOM and CRLF":          "\ufeff" + testDigest + "\r\n",
		"quoted":                `"` + testDigest + `"`,
		"sha256sum line":        testDigest + "  k3s\n",
		"tab separator":         testDigest + "\tk3s",
		"algorithm prefix":      "sha256:" + testDigest,
		"BSD format":            "SHA256 (k3s) = " + testDigest + "\nSHA256 (k3s-arm64) = " + otherDigest,
		"comment":               "# was " + otherDigest + "\n" + testDigest,
		"file":                  checksumFile,
		"file with CRLF":        "\ufeff" + strings.ReplaceAll(checksumFile, "\n", "\r\n"),
		"file with CR":          strings.ReplaceAll(checksumFile, "\n", "\r"),
		"file with directories": strings.ReplaceAll(checksumFile, "  ", " *dist/"),
	} {
		if actual, err := (Binary{Path: "downloads/k3s", SHA256: text}).parseDigest(); err != nil || actual != testDigest {
			t.Errorf("%s: parseDigest() = %q, %v, expected %s", name, actual, err, testDigest)
		}
	}
}

func TestParseArchitecture(t *testing.T) {
	padding := strings.Repeat("\x00", 12)
	for header, expected := range map[string]string{
		"\x7fELF\x02\x01" + padding + "\x3e\x00": "EM_X86_64 (ELFCLASS64)",
		"\x7fELF\x01\x01" + padding + "\x28\x00": "EM_ARM (ELFCLASS32)",
		"\x7fELF\x02\x02" + padding + "\x00\x16": "EM_S390 (ELFCLASS64)",
		"\x7fELF":                                "",
		"<html>404 Not Found</html>":             "",
	} {
		if actual, _ := parseArchitecture([]byte(header)); actual != expected {
			t.Errorf("parseArchitecture(%q) = %q, expected %q", header, actual, expected)
		}
	}
}

func FuzzParsers(f *testing.F) {
	f.Add(testDigest + "  k3s\n")
	f.Add("\x7fELF\x02\x01" + strings.Repeat("\x00", 14))
	f.Fuzz(func(t *testing.T, text string) {
		digest, err := Binary{SHA256: text}.parseDigest()
		if err == nil && (len(digest) != 64 || !strings.Contains(strings.ToLower(text), digest)) {
			t.Errorf("parseDigest(%q) = %q, expected 64 digits of the input", text, digest)
		}
		if architecture, ok := parseArchitecture([]byte(text)); ok && !strings.HasPrefix(text, "\x7fELF") {
			t.Errorf("parseArchitecture(%q) = %s, expected no result without the ELF magic number", text, architecture)
		}
	})
}
