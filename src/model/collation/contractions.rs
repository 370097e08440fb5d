//! The character sequences that UCA 14.0 weights as a unit. Their weights are loaded from the server.

/// Each entry has prefixes, separated by spaces, and the inclusive ranges of code points that can follow them.
const CONTRACTIONS: &[(&str, &[(u32, u32)])] = &[
    ("\u{6C} \u{4C}", &[(0xB7, 0xB7), (0x387, 0x387)]),
    ("\u{438} \u{418}", &[(0x306, 0x306)]),
    ("\u{627}", &[(0x653, 0x655)]),
    ("\u{648} \u{64A}", &[(0x654, 0x654)]),
    ("\u{9C7}", &[(0x9BE, 0x9BE), (0x9D7, 0x9D7)]),
    ("\u{B47}", &[(0xB3E, 0xB3E), (0xB56, 0xB57)]),
    ("\u{B92}", &[(0xBD7, 0xBD7)]),
    ("\u{BC6}", &[(0xBBE, 0xBBE), (0xBD7, 0xBD7)]),
    ("\u{BC7}", &[(0xBBE, 0xBBE)]),
    ("\u{C46}", &[(0xC56, 0xC56)]),
    ("\u{CBF} \u{CC6}\u{CC2} \u{CCA}", &[(0xCD5, 0xCD5)]),
    ("\u{CC6}", &[(0xCC2, 0xCC2), (0xCD5, 0xCD6)]),
    ("\u{D46}", &[(0xD3E, 0xD3E), (0xD57, 0xD57)]),
    ("\u{D47}", &[(0xD3E, 0xD3E)]),
    ("\u{DD9}", &[(0xDCA, 0xDCA), (0xDCF, 0xDCF), (0xDDF, 0xDDF)]),
    ("\u{DD9}\u{DCF} \u{DDC}", &[(0xDCA, 0xDCA)]),
    ("\u{E40} \u{E41} \u{E42} \u{E43} \u{E44}", &[(0xE01, 0xE2E)]),
    ("\u{E4D}", &[(0xE32, 0xE32)]),
    (
        "\u{EC0} \u{EC1} \u{EC2} \u{EC3} \u{EC4}",
        &[
            (0xE81, 0xE82),
            (0xE84, 0xE84),
            (0xE86, 0xE8A),
            (0xE8C, 0xEA3),
            (0xEA5, 0xEA5),
            (0xEA7, 0xEAE),
            (0xEDC, 0xEDF),
        ],
    ),
    ("\u{ECD}", &[(0xEB2, 0xEB2)]),
    ("\u{F71}", &[(0xF72, 0xF72), (0xF74, 0xF74), (0xF80, 0xF80)]),
    ("\u{FB2} \u{FB3}", &[(0xF80, 0xF81)]),
    ("\u{FB2}\u{F71} \u{FB3}\u{F71}", &[(0xF80, 0xF80)]),
    ("\u{1025}", &[(0x102E, 0x102E)]),
    ("\u{19B5} \u{19B6} \u{19B7} \u{19BA}", &[(0x1980, 0x19AB)]),
    (
        "\u{1B05} \u{1B07} \u{1B09} \u{1B0B} \u{1B0D} \u{1B11} \u{1B3A} \u{1B3C} \u{1B3E} \u{1B3F} \u{1B42}",
        &[(0x1B35, 0x1B35)],
    ),
    ("\u{AAB5} \u{AAB6} \u{AAB9} \u{AABB} \u{AABC}", &[(0xAA80, 0xAAAF)]),
    ("\u{11131} \u{11132}", &[(0x11127, 0x11127)]),
    ("\u{11347}", &[(0x1133E, 0x1133E), (0x11357, 0x11357)]),
    ("\u{114B9}", &[(0x114B0, 0x114B0), (0x114BA, 0x114BA), (0x114BD, 0x114BD)]),
    ("\u{115B8} \u{115B9}", &[(0x115AF, 0x115AF)]),
    ("\u{11935}", &[(0x11930, 0x11930)]),
];

pub fn list_uca1400_contractions() -> Vec<String> {
    let mut contractions = Vec::new();
    for (prefixes, suffixes) in CONTRACTIONS {
        for suffix in suffixes.iter().flat_map(|&(first, last)| first..=last).filter_map(char::from_u32) {
            contractions.extend(prefixes.split(' ').map(|prefix| format!("{prefix}{suffix}")));
        }
    }
    contractions
}
